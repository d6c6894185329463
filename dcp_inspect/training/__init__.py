"""What runs inside a user's training job."""
