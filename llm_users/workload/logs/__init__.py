"""Production's logs and spans, turned into a trace that holds no text and no id of theirs.

`reading` gives a Call for each record, `copies` joins the records of one call, `conversations` and
`sharing` relate a call to earlier ones, and `trace` writes the rows.
"""
