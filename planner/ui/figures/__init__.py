"""Plotly figures: pure functions of a plan, with no Streamlit in them."""
