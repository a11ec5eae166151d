"""What each command shows. A page fills a document with blocks, and judges nothing."""
