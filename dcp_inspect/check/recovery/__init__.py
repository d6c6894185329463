"""Open a save that died before its metadata was written.

Data files hold no keys, so `rebuild` borrows the index of another step of the job, called `like`.
A *place* is the position that an item had in a file of `like`, and its *predecessor* is the item
that `like` has there. `walking` finds this save's items, and `evidence` decides which of them are
proven to belong to the key of their place: by their values (`samples`, `closeness`), or else by
the items around them (`inference`).
"""
