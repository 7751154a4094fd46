"""The parts of the CSV reader: `text` cuts a file up, `layout` and `header` work out its form, `parser` reads it."""
