"""Where outputs and caches go."""

import dagster as dg
from pydantic import Field

from shardwright.core.storage import locate
from shardwright.recipe import Recipe


class Storage(dg.ConfigurableResource["Storage"]):
    """Moves the recipes' outputs and caches. What is left unset stays where each recipe says."""

    output: str | None = Field(
        default=None, description="A folder or URL. Each recipe's output goes to <output>/<name>."
    )
    work: str | None = Field(default=None, description="A folder or URL. Each recipe's cache goes to <work>/<name>.")

    def placed(self, recipe: Recipe, name: str) -> Recipe:
        """The recipe with these places. Relative ones resolve against the current folder."""
        output, run = recipe.output, recipe.run
        if self.output:
            output = output.model_copy(update={"path": (locate(self.output) / name).url})
        if self.work:
            run = run.model_copy(update={"work": (locate(self.work) / name).url})
        return recipe.model_copy(update={"output": output, "run": run})
