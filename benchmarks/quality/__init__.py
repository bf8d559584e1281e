"""Success, and fidelity to the teacher."""
