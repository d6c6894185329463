"""The one way to a checkpoint's values. Four things take part in every read, in this order.

1. A `Reader` (reader.py) belongs to one open checkpoint. A feature asks it for a key, and gets a
   `Source` for a tensor or a `StoredObject`. This uses the index and the seal, and reads no value.

2. A `Source` (source.py) says where a tensor's values are, or how they are computed. It holds no
   open file and nothing that it has read, so it can be sliced, shared and sent to a worker. The
   feature cuts its sources into `Unit`s of work.

3. `scan` (scanning.py) takes those units and the feature's function `work(unit, reading)`. It
   groups the units into batches and runs them, on threads or on the user's executor.

4. A `Reading` (reading.py) is made by `scan` for each batch, on the worker. It holds all the state
   that a source may not: fetched bytes, parsed archives and running checksums. `work` passes it to
   the source's methods, such as `read` and `slabs`.

The values that `work` sees are not verified yet, since a checksum is known only at an item's last
byte. `scan` completes the checksums that a unit left open, and gives a unit's answer only if they
hold. On leaving its block, it makes sure that no file was saved over. So a feature never makes a
`Reading` itself, and publishes nothing until `scan` has ended.

docs/architecture.md has a glossary, and follows one read down to the bytes.
"""
