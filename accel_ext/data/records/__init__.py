"""Stage 2: from a record, in any of the usual layouts, to a document."""
