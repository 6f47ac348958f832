"""Finds personal data in free text, for the rule `scrub`.

Every pattern is bounded, or starts only where its run of characters does, so time is linear in the text. None asks a
library for the world's numbering plans: an upgrade would then change what is stored.
"""
