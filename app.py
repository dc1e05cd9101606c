"""The dashboard: streamlit run app.py"""

from moesim.dashboard.main import main

main()
