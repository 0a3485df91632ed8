"""What describes rows and columns: attributes, keys and metadata."""
