"""What several sources share. Nothing here is a source, or imports one."""
