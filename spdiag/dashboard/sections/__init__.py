"""What the dashboard and the HTML report both show, as lists of blocks. Nothing here imports Streamlit."""
