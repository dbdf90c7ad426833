"""What the router and the ranks both run on: tasks, mailboxes and the route table."""
