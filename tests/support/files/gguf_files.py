"""Writes GGUF files with the gguf package, which shares no code with gpuplan's reader."""

from contextlib import closing, contextmanager

import gguf


@contextmanager
def open_gguf_writer(path, architecture, **writer_options):
    """Yield a writer, and write its metadata and tensors to `path` on exit."""
    with closing(gguf.GGUFWriter(path, architecture, **writer_options)) as writer:
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
