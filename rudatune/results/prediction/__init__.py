"""What the results for a set's other keys say about a key that has none.

`features` turns a key into numbers and `model` does the arithmetic; both are pure. `predictor`
feeds the model with stored records, and `accuracy` says how far it can be trusted.
"""
