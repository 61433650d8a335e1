from django.db import migrations, models


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel("Order", [("id", models.BigAutoField(primary_key=True))]),
        migrations.CreateModel(
            "Payment",
            [("id", models.BigAutoField(primary_key=True)), ("order_id", models.IntegerField())],
        ),
    )
