"""`egopipe export`: write a trained model as a folder that another library loads."""
