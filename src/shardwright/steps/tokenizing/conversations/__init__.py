"""The parts of the `chat` step, in the order in which a record meets them.

`columns` and `layouts` find its conversation, and `messages` gives that one spelling. `forms` fits it to the
template, which `templates` finds and `rendering` runs. `losses` checks on its skeleton that all of it was
printed, `slots` and `turns` find what the assistant wrote, and `masks` and `rows` make the tokens.
"""
