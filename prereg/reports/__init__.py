"""What a reviewer is handed. Users' text stays text in every format."""
