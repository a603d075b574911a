"""The agent as Python sees it: its client, and its operations by subject.

Each operation is a class whose fields are its arguments:

    Prepare(spool="/nvme/spool").call(node.agent, cancel).spool_free
"""
