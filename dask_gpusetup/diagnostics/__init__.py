"""See what workers really got, and find out why when it is wrong."""
