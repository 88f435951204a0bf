"""Looking at a trained model: its evaluation, the HTML report and Grad-CAM."""
