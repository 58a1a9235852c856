"""Log formats. Each is one module of this folder, which is found without being listed.

A format's module has:

- `NAME`: what the user is told that their file holds.
- `recognises(row) -> bool`: whether a row is in this format. It is asked about the rows of every
  other format too, and about rows of a table, whose cells are all text.
- `read(row)`: the row's `Log`, or a list of them, or None for a row that is no call of a model.
  For a bad row it raises `DtjaxError("cause; cure")`, to which the row's place is added. A missing
  key or a value of the wrong type also makes a bad row, so a reader need not check for those.

It may also have:

- `unpack(row) -> list[Row]`, where one row holds several, which are then read one by one.
- `join_key(row) -> str`, where one conversation is spread over rows. Those with the same key are
  given to `read(*rows)` together, in the file's order. A row with an empty key stands alone.
- `RANK`: of the formats that recognise a row, that of the lowest rank reads it. The default is 0.

A format that wraps a request and its response hands them to `exchange.read_exchange`.
"""
