"""What an encoder computes next: requests as whole texts, and the scheduler that packs those into steps."""
