"""What is known of whole libraries."""

# These look after their own state: no snapshot puts it back, and their code is not followed.
CLIENT_PACKAGES = frozenset(
    {"aiobotocore", "aiohttp", "azure", "boto3", "botocore", "fsspec", "gcsfs", "google", "grpc", "h5py", "httpcore"}
    | {"httpcore2", "httpx", "httpx2", "lmdb", "minio", "paramiko", "psycopg", "psycopg2", "psycopg_pool", "pymongo"}
    | {"pymysql", "redis", "requests", "s3fs", "smart_open", "sqlalchemy", "tqdm", "urllib3"}
)
# Threads may share these packages' objects, unless an adapter says otherwise. Tokenizers take turns.
THREAD_SAFE_PACKAGES = CLIENT_PACKAGES | {"obstore", "s3torchconnector", "s3torchconnectorclient", "tokenizers"}
