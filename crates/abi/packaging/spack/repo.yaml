repo:
  namespace: rmpi
