"""Random, seeded moves through the command line, against real stores, PostgreSQL and MinIO.

Moves change or damage the source, the stores and their landing areas, touch, link and patch files,
write live shots, evict, move, prune and restore, run and interrupt commands, lose the catalog, add
a second one, or set the clock wrong. Each world has one source and two stores, in directories or
S3, with either store format and the layout `lhd` or `imas`. After every move, an oracle that shares
no code with shotrelay checks these properties:

- A verified file has its bytes at the path that `locate` gives. Damage that no audit has read yet
  is excused, and so is an unmounted store until the next sync.
- Exit status 0 means that every wanted file is verified.
- Bytes that were once verified are at their path, in `superseded/` or in an image, unless a move
  destroyed their last copy or pruned it. So no eviction takes a last copy, except of a renamed
  file under its former name.
- What was evicted stays gone, and a restore replaces nothing.
- Damage or loss at the source changes no copy before `sync --yes`.
- Nobody can read a copy, receipt, record or spool who can't read its files at the source. A `chmod`
  at the source counts once a sync has reached that store.
- A file that was always readable has readable copies, unless it has left the source and its folder
  there has only closed files.

At the end, the test fixes every cause and acknowledges what is lost, and a sync must then succeed.
It also fails if a move never had an effect, or a check had nothing to check.

    make model    # 2,000 moves in 20 worlds; `make test-all` plays about 160
    make model ARGS="--moves 500 --model-seed 7"
    make model ARGS="--world directory,imas,files,volumes --model-seed 7 --play purge,sync"

A failure prints a command like the last one, which replays it. Leave out moves to shorten the case.
"""
