"""What makes one conversation, or one request to think, mean the same in every model's own template.

A conversation is changed only where its template would refuse it or leave a part out. What is done to a message
depends on the messages before it alone, so a conversation's next prompt begins with its last one.
"""
