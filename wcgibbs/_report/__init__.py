"""What the package shows to people: reports as text, HTML and JSON, and progress bars."""
