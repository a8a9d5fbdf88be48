"""Decodes CSV input. The JSON decoder, Arrow input and casts also use the field parsers in `fields`."""
