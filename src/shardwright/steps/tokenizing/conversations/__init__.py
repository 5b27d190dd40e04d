"""The parts of the `chat` step, in the order in which a record meets them.

`columns` and `layouts` find its conversation, and `messages` gives that one spelling. `forms` fits it to the
template, which `templates` finds and `rendering` runs. `losses` checks that all of it was printed, `turns` finds
what the assistant wrote, and `masks` and `rows` make the tokens.
"""
