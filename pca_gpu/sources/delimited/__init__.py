"""The parts of the CSV reader.

`text` cuts a file into chunks, `layout` and `header` work out how it is written, and `parser` reads it, by
`scanner` and `decimals` where it can.
"""
