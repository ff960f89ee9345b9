"""The Streamlit shell: the server, the open run, and how blocks are drawn."""
