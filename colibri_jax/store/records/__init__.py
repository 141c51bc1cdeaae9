"""What runs leave on disk for later ones: KV pages, chats and routing."""
