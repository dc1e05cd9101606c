"""The Streamlit dashboard. It holds no logic of its own."""
