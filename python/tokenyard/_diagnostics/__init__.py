"""What `Group.diagnose` returns, as text, as a picture and as a trace."""
