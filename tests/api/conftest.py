import pytest

from benchmarks.service_processes import postgresql, postgresql_programs


@pytest.fixture(scope="session")
def postgres_server():
    if postgresql_programs() is None:
        pytest.skip("PostgreSQL is not installed")
    with postgresql() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database."""
    import psycopg

    with psycopg.connect(postgres_server, autocommit=True) as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres_server
