from django.db import models


class Order(models.Model):
    pass


class Payment(models.Model):
    order_id = models.IntegerField()
