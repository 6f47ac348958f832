"""What each rule stores, in words."""

# Views carry these as comments, so a changed text makes every view anew.
RULE_MEANINGS = {
    "keep": "as in the source",
    "hash": "a pseudonym; equal values have equal pseudonyms",
    "email": "a pseudonym of the trimmed, lower-cased address",
    "phone": "a pseudonym of the number in E.164 form",
    "redact": "a constant",
    "mask": "all but a few characters are hidden",
    "ip": "the network, without the host",
    "date": "cut to the first day of its period",
    "bucket": "the range that holds the number",
    "scrub": "the text without its email addresses, phone numbers, card numbers, IBANs and IP addresses; names stay",
    "json": "only the paths that have a rule",
    "function": "made by a function of the team's own",
}
