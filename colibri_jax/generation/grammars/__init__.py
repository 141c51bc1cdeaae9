"""Hold an answer to a schema, or to calls of tools."""
