"""The site of a results folder: `index.html`, and the script that links the stages' pages to each other.

A stage's page is finished work and never changes. So it holds only the link up to the index, and loads
`site.js` for all that may change later: its neighbours, its verdict, and whether it is stale.
"""
