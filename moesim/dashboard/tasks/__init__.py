"""Long work, described as data so that a work file can hold it. These modules run in workers, without Streamlit."""
