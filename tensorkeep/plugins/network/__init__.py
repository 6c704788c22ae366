"""What every plugin that speaks HTTP shares. It is not a plugin itself.

A plugin for an object store supplies its requests and the meaning of its errors. The rest is here:

    sockets     TCP and TLS, spread over a host's addresses. Only it and `tls` touch a socket.
    tls         `BulkTls`, which moves many TLS records in one call without the GIL.
    transport   Requests over pooled connections, from and into the caller's buffers.
    download    `RangedReader`, which resumes a broken read and never mixes versions.
    multipart   `ObjectWriter` and `PartUploader`, which send parts under one `MemoryBudget`.
    commit      `Commit`, which finds out whether a write landed although its reply was lost.
    errors      The failures that all stores have in common.
"""
