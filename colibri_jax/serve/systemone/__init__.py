"""TypeSafe's API for typed questions: `POST /v1/systemone`, and its entries in `GET /v1/models`."""
