"""An index type that the first migration imports, so its name and place are fixed."""

from typing import Any

from django.db import models

from fleet.db import dialect


class WordIndex(models.Index):
    """Serves `icontains` on PostgreSQL, by trigrams. Where pg_trgm cannot be had, a search reads every row instead.

    SQLite has no such index, and gets a plain one.
    """

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **options: Any) -> Any:
        if not dialect().has_trigram_indexes:
            return super().create_sql(model, schema_editor, using, **options)
        quote = schema_editor.quote_name
        columns = ", ".join(f"UPPER({quote(name)}::text) gin_trgm_ops" for name in self.fields)
        return f"""
            DO $$ BEGIN
                CREATE EXTENSION IF NOT EXISTS pg_trgm;
                CREATE INDEX {quote(self.name)} ON {quote(model._meta.db_table)} USING gin ({columns})
                    WITH (gin_pending_list_limit = 256);
            EXCEPTION WHEN insufficient_privilege OR undefined_file OR undefined_object OR feature_not_supported THEN
                RAISE WARNING 'Without the extension pg_trgm, searching a long job history is slow.';
            END $$
        """
