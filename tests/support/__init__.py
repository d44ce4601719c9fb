"""What the tests share. Every process that a test starts imports this file, so it imports nothing."""
