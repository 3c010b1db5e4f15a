"""Making a new store from what an older one holds."""
