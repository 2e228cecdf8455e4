"""Everything that writes a workspace: ingestion, compaction, builds, erasure and backup."""
