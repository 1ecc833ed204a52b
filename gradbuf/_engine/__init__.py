"""What every wrapper runs on: engines, their groups, and the calls between them and C++."""
