"""A plan for people: the summary, the explanation and the HTML page."""
