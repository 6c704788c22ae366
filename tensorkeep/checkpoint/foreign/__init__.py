"""Single files and other tools' formats, and telling which format a URI holds."""
