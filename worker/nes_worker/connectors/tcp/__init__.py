"""The TCP source and sink. Both are clients."""
