"""What pandas, Hugging Face and Spark record about a table's columns, in Arrow's and Parquet's metadata."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

SPARK_KEY = "org.apache.spark.sql.parquet.row.metadata"
# A record that is absent or odd says nothing.
ODD_RECORD = (ValueError, KeyError, TypeError, AttributeError)


def schema_metadata(schema: Any) -> dict[str, str]:
    """That of an Arrow schema, as text."""
    return {
        key.decode(errors="replace"): text.decode(errors="replace") for key, text in (schema.metadata or {}).items()
    }


def index_columns(metadata: Mapping[str, str]) -> tuple[str, ...]:
    with suppress(*ODD_RECORD):
        return tuple(name for name in json.loads(metadata["pandas"])["index_columns"] if isinstance(name, str))
    return ()


def label_columns(metadata: Mapping[str, str]) -> set[str]:
    """The columns whose numbers stand for categories or classes."""
    labels: set[str] = set()
    with suppress(*ODD_RECORD):
        columns = json.loads(metadata["pandas"])["columns"]
        labels.update(column["field_name"] for column in columns if column["pandas_type"] == "categorical")
    with suppress(*ODD_RECORD):
        features = json.loads(metadata["huggingface"])["info"]["features"]
        labels.update(name for name, feature in features.items() if _is_class_label(feature))
    with suppress(*ODD_RECORD):
        for column in json.loads(metadata[SPARK_KEY])["fields"]:
            if column["metadata"].get("ml_attr", {}).get("type") == "nominal":
                labels.add(column["name"])
    return labels


def _is_class_label(feature: Any) -> bool:
    """Whether a Hugging Face feature is a class, or a list of classes."""
    if isinstance(feature, list):
        return _is_class_label(feature[0])
    return feature.get("_type") == "ClassLabel" or ("feature" in feature and _is_class_label(feature["feature"]))
