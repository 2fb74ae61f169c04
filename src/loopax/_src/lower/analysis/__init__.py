"""What can be known of a program. Nothing here changes one."""
